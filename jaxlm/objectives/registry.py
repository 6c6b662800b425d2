"""Each objective's class, by its name in the config."""

from jaxlm.config.objectives import CAUSAL, IMAGES, MASKED, RETRIEVAL, SPANS
from jaxlm.objectives.base import Objective
from jaxlm.objectives.causal_lm import CausalLM
from jaxlm.objectives.image_classification import ImageClassification
from jaxlm.objectives.masked_lm import MaskedLM
from jaxlm.objectives.retrieval import Retrieval
from jaxlm.objectives.span_qa import SpanQA

OBJECTIVES: dict[str, type[Objective]] = {
    CAUSAL: CausalLM,
    MASKED: MaskedLM,
    SPANS: SpanQA,
    RETRIEVAL: Retrieval,
    IMAGES: ImageClassification,
}
