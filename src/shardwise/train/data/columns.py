"""The columns that give a row its meaning, and the names that they have in a source."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# The sets of columns that make a row trainable, in order of precedence. The last of each holds what is learned.
SHAPES = (
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("text",),
    ("input_ids",),
)
COLUMNS = frozenset(column for shape in SHAPES for column in shape)
EXPECTED_COLUMNS = "`text`, or `prompt` and `completion`, or `messages`, or `instruction` and `output`"

CONTEXT_COLUMNS = ("system", "system_prompt", "input", "context", "history", "tools", "functions", "documents")
TEMPLATE_OPTIONS = "chat_template_kwargs"
MASK_COLUMNS = ("labels", "completion_mask", "assistant_masks", "loss_mask")
TOKEN_COLUMNS = (*MASK_COLUMNS, "attention_mask", "position_ids", "seq_lengths")
VERDICT_COLUMNS = ("label", "kto_tag", "chosen", "loss", "train", "weight")
MEDIA_COLUMNS = ("image", "images", "image_url", "image_path", "audio", "audios", "video", "videos", "pixel_values")
TRAINING_COLUMNS = COLUMNS.union(CONTEXT_COLUMNS, [TEMPLATE_OPTIONS], TOKEN_COLUMNS, VERDICT_COLUMNS, MEDIA_COLUMNS)
"""No other column changes what `train` does with a row."""


def column_name(spelling: str) -> str:
    return spelling.strip().lower()


@dataclass(frozen=True)
class Columns:
    """How the readers name a source's columns, and which of them they have to read."""

    renamed: Mapping[str, str | None] = field(default_factory=dict)
    """From our name to the source's, as in `{"prompt": "Frage"}`. With None, the column of our name is left out."""
    needed: frozenset[str] | None = None
    """By our names. Other columns need not be read. None stands for all."""

    def name_of(self, spelling: str) -> str | None:
        """Our name for a column of the source. None if it is left out, or if another column has taken its name."""
        name = column_name(spelling)
        for ours, theirs in self.renamed.items():
            if theirs is not None and column_name(theirs) == name:
                return ours
        return None if name in self.renamed else name

    def needs(self, name: str | None) -> bool:
        """`name` is what `name_of` gave."""
        return name is not None and (self.needed is None or name in self.needed)
