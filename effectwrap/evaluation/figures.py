"""Figure creation and saving. Matplotlib is optional, so it is imported lazily."""

from collections.abc import Iterable
from contextlib import closing
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import gymnasium as gym
import numpy as np

from effectwrap.core.types import Array, PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ANIMATION_SUFFIXES = ".gif", ".mp4"
_FRAMES_PER_SECOND = 4


def require_plotting(*, video: bool = False) -> None:
    """Raise `DependencyNotInstalled` unless figures, and MP4 files if `video`, can be written."""
    try:
        for module in ["matplotlib", "PIL"] + ["imageio_ffmpeg"] * video:
            import_module(module)
    except ImportError as error:
        raise gym.error.DependencyNotInstalled(
            f"Plotting requires the extra 'plot', but {module} cannot be imported. Run pip install "
            "matplotlib pillow imageio-ffmpeg."
        ) from error


def create_figure(width: float, height: float) -> "Figure":
    """Return a figure of `width` by `height` inches that is not registered with pyplot."""
    require_plotting()
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def finalize_figure(figure: "Figure", path: PathLike | None, dpi: int | None = 110) -> "Figure":
    """Disable mathtext, so that labels render verbatim, and save to `path` unless it is None."""
    from matplotlib.text import Text

    for text in figure.findobj(Text):
        text.set_parse_math(False)
    if path is not None:
        figure.savefig(prepare_output_path(path), dpi=dpi)
    return figure


def save_animation(figures: Iterable["Figure"], path: PathLike) -> None:
    """Write one frame for each of `figures`, as `save_video` does."""
    save_video(map(_render_figure, figures), path, _FRAMES_PER_SECOND)


def save_video(images: Iterable[Array], path: PathLike, frames_per_second: int) -> None:
    """Write RGB `images` as a GIF or an MP4, according to `path`'s suffix."""
    from PIL import Image

    if (suffix := Path(path).suffix.lower()) not in (".gif", ".mp4"):
        raise ValueError(f"path must end in .gif or .mp4, not {str(path)!r}.")
    require_plotting(video=suffix == ".mp4")
    # H.264 requires even dimensions.
    padded = (np.pad(x, [*((0, size % 2) for size in x.shape[:2]), (0, 0)], "edge") for x in images)
    path, frames = prepare_output_path(path), map(Image.fromarray, padded)
    first = next(frames)
    if suffix == ".gif":
        duration_ms = 1000 // frames_per_second
        first.save(path, save_all=True, append_images=frames, duration=duration_ms, loop=0)
        return
    from imageio_ffmpeg import write_frames

    path.write_bytes(b"")  # raises OSError if unwritable; write_frames ignores FFmpeg's exit status
    writer = write_frames(
        str(path.absolute()), first.size, fps=frames_per_second, quality=7, macro_block_size=2
    )
    with closing(writer):
        writer.send(None)
        for frame in chain([first], frames):
            writer.send(frame.tobytes())


def _render_figure(figure: "Figure") -> Array:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    (canvas := FigureCanvasAgg(figure)).draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def prepare_output_path(path: PathLike) -> Path:
    """Expand "~" in `path`, and create its parent directory."""
    output_path = Path(path).expanduser()
    output_path.parent.mkdir(parents=True, exist_ok=True)
    return output_path
