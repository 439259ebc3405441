"""OLMo 3: OLMo 2 with a window in three layers of every four."""

from dataclasses import replace

from glassformer.families import olmo2
from glassformer.families.rope import RopeByLayer
from glassformer.families.windows import alternating_windows

FAMILY = replace(
    olmo2.FAMILY,
    model_type="olmo3",
    architecture="Olmo3ForCausalLM",
    settings=(
        *olmo2.SHARED_SETTINGS,
        RopeByLayer(500_000.0, 500_000.0),  # transformers 5 ignores rope_theta in the windows
        alternating_windows(4096, period=4),
    ),
)
