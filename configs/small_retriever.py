"""A small retriever from scratch, in minutes on a CPU. Give it titled documents or text files as `data.train`."""

from ml_collections import ConfigDict

from jaxlm.config.bert import TOKENIZER, bert


def get_config() -> ConfigDict:
    config = bert("retrieval", width=128, layers=1, heads=2)
    config.model.update(mlp_width=128, token_types=0, positions="rope", post_norm=False)
    config.model.retriever.update(shared=True, scale_scores=True)
    config.data.update(tokenizer=TOKENIZER, seq_len=128, split="95,5")
    config.data.cloze.update(query_length=32, query_in_block=0.5)  # which teaches it to match words
    config.optimizer.update(lr=2e-3, beta2=0.98)
    config.schedule.warmup_share = 0.1
    config.train.update(steps=600, global_batch=64)
    config.eval.every = 100
    return config
