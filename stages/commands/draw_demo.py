def draw_demo() -> None:
    """Draw the demo's three synthetic tasks into data/demo."""
    from logitbank.pipeline.data import demo
    from logitbank.stages.project.layout import DEMO

    demo.draw_demo(DEMO)
