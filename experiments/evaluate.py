"""sparsereel evaluate --videos=DIR --out=FILE.json [--features=MODEL [--reference=DIR]] [--paired=DIR]

Measures any folder of videos: their motion, saturation and seams and, on a model's features, their subject
consistency and their Fréchet distance to reference clips. Paired videos of the same names give PSNR and SSIM too.
"""

from pathlib import Path
from typing import Any

from absl import flags

from sparsereel.errors import InputError
from sparsereel.evaluation import evaluate
from sparsereel.evaluation.folders import MOST_FRAMES, TOKEN_SIZE
from sparsereel.experiments import command_line
from sparsereel.files import read_json, write_json
from sparsereel.ownership import MARK, refuse_to_replace


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    flags.DEFINE_string("videos", None, "Names the folder of videos to measure.", options, required=True)
    flags.DEFINE_string("out", None, "Names the .json file for the figures.", options, required=True)
    flags.DEFINE_string(
        "features", "", "Names a model of images or videos, as a folder or on the Hub: facebook/dinov2-small.", options
    )
    flags.DEFINE_string("reference", None, "Names a folder of real clips, for the Fréchet distance.", options)
    flags.DEFINE_string("paired", None, "Names a folder with a video of each name, for PSNR and SSIM.", options)
    flags.DEFINE_integer("frames", MOST_FRAMES, "Measures at most this many frames of each video.", 2, None, options)
    flags.DEFINE_integer("token_size", TOKEN_SIZE, "Looks for seams at multiples of so many pixels.", 2, None, options)
    command_line.define_overwrite(options)
    if command_line.parse(options, arguments, __doc__):
        raise InputError("this command takes no config")
    out = Path(options.out).expanduser()
    if out.suffix.lower() != ".json" or out.is_dir():
        raise InputError(f"{out} must be a file name that ends in .json")
    if not options.overwrite:
        refuse_to_replace([out], _is_our_report)
    settings: dict[str, Any] = {
        name: options[name].value for name in ("features", "reference", "paired", "frames", "token_size")
    }
    report = evaluate(options.videos, **settings)
    write_json(out, report | {"settings": settings, "comment": MARK})
    for name, taken_on in report["taken_on"].items():
        print(f"{name:20}{'none' if report[name] is None else format(report[name], '.4f'):>10}  on {taken_on}")
    print(f"wrote {out}")


def _is_our_report(file: Path) -> bool:
    try:
        report = read_json(file)
    except InputError:
        return False
    return isinstance(report, dict) and report.get("comment") == MARK and "taken_on" in report
