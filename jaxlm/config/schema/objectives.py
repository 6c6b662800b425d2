"""The names of the built-in objectives, by which a key says who reads it."""

CAUSAL = "causal_lm"
MASKED = "masked_lm"
SPANS = "span_qa"
RETRIEVAL = "retrieval"
IMAGES = "image_classification"
DPO = "dpo"

DECODERS = (CAUSAL, DPO)
TEXT_ENCODERS = (MASKED, SPANS, RETRIEVAL)
ON_TEXT = (*DECODERS, *TEXT_ENCODERS)
