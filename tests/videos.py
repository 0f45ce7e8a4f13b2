"""Small videos for tests."""

from pathlib import Path

import av


def film(path, images, codec="mpeg4", rate=25, ticks=None, rotation=0):
    """`ticks` gives each frame's time, in units of 1 / `rate` seconds."""
    Path(path).parent.mkdir(exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=rate, width=64, height=48, pix_fmt="yuv420p")
        stream.options = {"qmax": "2"}
        if rotation:
            stream.set_display_rotation(rotation)
        for n, image in enumerate(images):
            frame = av.VideoFrame.from_image(image)
            frame.pts = ticks[n] if ticks else n
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
