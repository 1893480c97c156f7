"""sparsereel prepare --config=C --videos=DIR --out=DIR

Decodes a folder of captioned clips at the config's size and frame rate. `data.videos` can then name the result.
"""

from absl import flags

from sparsereel.data import prepare
from sparsereel.experiments import command_line


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    command_line.define_config(options)
    flags.DEFINE_string("videos", None, "A folder of clips, each with its caption in a .txt file beside it.", options)
    flags.DEFINE_string("out", None, "The folder to prepare into.", options)
    overrides = command_line.parse(options, arguments, __doc__)
    prepare(options.videos, options.out, command_line.load_config(options.config, overrides).data)
