"""Videos for people to watch."""

import io
from collections.abc import Iterable

import av

from robopolicy.arrays import Pixels


def encode_mp4(frames: Iterable[Pixels], fps: int) -> bytes:
    """Encode (height, width, 3) frames as H.264, which every browser plays."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=fps, options={"crf": "23", "preset": "veryfast"})
        stream.pix_fmt = "yuv420p"
        for index, frame in enumerate(frames):
            if index == 0:
                # 4:2:0 colour needs even sides; the encoder rescales each frame to these.
                stream.height, stream.width = (side + side % 2 for side in frame.shape[:2])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return buffer.getvalue()
