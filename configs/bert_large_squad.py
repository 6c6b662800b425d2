"""Fine-tunes the second phase's BERT-large on SQuAD v1.1."""

from ml_collections import ConfigDict

from jaxlm.config.bert import bert_large


def get_config() -> ConfigDict:
    config = bert_large("span_qa")
    config.data.update(train="data/squad/train-v1.1.json", eval="data/squad/dev-v1.1.json", seq_len=384)
    config.optimizer.lr = 5e-5
    config.schedule.warmup_share = 0.1
    config.train.update(init_from="runs/bert_large_phase2", epochs=3, global_batch=256)
    config.eval.batches = None
    return config
