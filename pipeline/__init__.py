"""The science, as a library: data, teachers, students, methods and the report."""
