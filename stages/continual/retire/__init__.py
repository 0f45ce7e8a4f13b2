"""`retire`: letting a task's data go, and keeping the students that learnt from it."""
