"""What a model computes, apart from how it is spelled."""

from dataclasses import dataclass, replace

VOCABULARY = 64
LONGEST = 64
HEADS_FIRST = (0, 1, 2, 3)


@dataclass(frozen=True)
class Meaning:
    causal: bool
    cache: bool
    presents: bool
    cache_order: tuple[int, ...]
    masked: bool
    cross: bool
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    scale: float
    softcap: float
    sink: str
    window: int
    bias: str
    rotary_channels: int
    interleaved: bool
    positions: str
    position_axes: int
    head_norms: bool
    projection_bias: bool
    rms: bool
    norm_first: bool
    pooling: str
    fixed_shapes: bool


def draw_meaning(random):
    def one_of(*options):
        return random.choice(options)

    def chance(probability):
        return random.random() < probability

    causal, masked = chance(0.6), chance(0.85)
    heads, head_size = one_of(1, 2, 2, 4, 4, 6), one_of(16, 16, 32, 32, 8, 12)
    groups = one_of(*(size for size in range(1, heads + 1) if heads % size == 0)) if causal or chance(0.2) else 1
    channels = one_of(head_size, head_size, head_size // 4 * 2) if chance(0.75 if causal else 0.3) else 0
    cache = causal and chance(0.7)
    return Meaning(
        causal=causal,
        cache=cache,
        presents=cache or (causal and chance(0.3)),
        cache_order=one_of(*[HEADS_FIRST] * 8, (0, 2, 1, 3), (0, 1, 3, 2)),
        masked=masked,
        cross=causal and chance(0.12),
        layers=one_of(1, 2),
        width=heads * head_size if chance(0.7) else 24,
        heads=heads,
        kv_heads=heads // groups,
        head_size=head_size,
        value_size=head_size if chance(0.9) else 8,
        scale=head_size**-0.5 if chance(0.7) else one_of(1.0, 0.1),
        softcap=one_of(2.0, 30.0) if chance(0.1) else 0.0,
        sink=one_of("learned", "learned", "zero") if chance(0.15) else "",
        window=one_of(1, 3, 8, 4096) if chance(0.25) else 0,
        bias=one_of("alibi", "relative", "input", "keys") if chance(0.2) else "",
        rotary_channels=channels,
        interleaved=chance(0.3),
        positions=one_of("input", "input", "slots", "counted" if masked else "slots"),
        position_axes=3 if chance(0.2) else 1,
        head_norms=chance(0.15),
        projection_bias=chance(0.5),
        rms=chance(0.5),
        norm_first=chance(0.6),
        pooling=one_of("", "mean", "first") if masked and not causal else "",
        fixed_shapes=chance(0.1),
    )


def vary_layer(meaning, random):
    """A later layer may have another window, scale or rotary."""
    changes = {
        "window": random.choice((0, 2, 5)) * meaning.causal,
        "scale": meaning.scale / 2,
        "rotary_channels": random.choice((0, meaning.rotary_channels // 4 * 2)),
        "interleaved": not meaning.interleaved,
        "bias": "",
    }
    return replace(meaning, **dict(random.sample(sorted(changes.items()), 2)))
