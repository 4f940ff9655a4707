"""The assumptions that several bounds share, in words."""

SUBGAUSSIAN_LOSS = "independent samples; each hypothesis' loss has its MGF scale"
SUBGAUSSIAN_INCREMENTS = "independent samples; each difference of losses has its MGF scale"
INDEPENDENT_SAMPLES = "independent samples with a known law"
