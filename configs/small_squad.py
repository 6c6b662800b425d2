"""Teaches DistilBERT to answer questions, in minutes on a CPU. Give it a SQuAD file as `data.train`."""

from ml_collections import ConfigDict

import jaxlm


def get_config() -> ConfigDict:
    config = jaxlm.default_config()
    config.objective = "span_qa"
    config.model.update(embedding_dropout=0.0, residual_dropout=0.0, attention_dropout=0.0)
    config.data.update(seq_len=192, split="85,15")
    config.data.questions.update(stride=48, question_length=32)
    config.optimizer.update(lr=8e-5, beta2=0.99, weight_decay=0.01)
    config.schedule.update(kind="linear", warmup_share=0.1)
    config.train.update(init_from="distilbert/distilbert-base-uncased", steps=300, global_batch=8)
    config.checkpoint.keep = 1
    config.eval.batches = None
    return config
