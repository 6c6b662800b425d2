"""BERT, DistilBERT and ViT."""

from jaxlm.hf.conversions.derived import GELU, IMAGE, activation
from jaxlm.hf.families.family import CLASSIC, QKV, Family

ENCODER_KEYS = {
    "hidden_size": (768, "width"),
    "num_hidden_layers": (12, "layers"),
    "num_attention_heads": (12, "heads"),
    "intermediate_size": (3072, "mlp_width"),
    "layer_norm_eps": (1e-12, "norm_eps"),
    "initializer_range": (0.02, "init_std"),
}
TEXT_KEYS = {"vocab_size": (30_522, "vocab_size"), "max_position_embeddings": (512, "max_positions")}
BERT_TABLES = {
    "embedding": "embeddings.word_embeddings",
    "position_embedding": "embeddings.position_embeddings",
    "type_embedding": "embeddings.token_type_embeddings",
    "embedding_norm": "embeddings.LayerNorm",
}
BERT_BLOCK = {
    "layers": "encoder.layer",
    "attention.out": "attention.output.dense",
    "mlp.up": "intermediate.dense",
    "mlp.down": "output.dense",
}

BERT = Family(
    "BERT",
    "BertModel",
    ENCODER_KEYS
    | TEXT_KEYS
    | {
        "type_vocab_size": (2, "token_types"),
        "hidden_dropout_prob": (0.1, "residual_dropout", "embedding_dropout"),
        "attention_probs_dropout_prob": (0.1, "attention_dropout"),
    },
    BERT_TABLES
    | BERT_BLOCK
    | {name: name.replace(".", ".self.") for name in QKV}
    | {"attention_norm": "attention.output.LayerNorm", "mlp_norm": "output.LayerNorm"},
    (GELU,),
    is_lenient=True,
    heads_divide_width=True,
    prefix="bert.",
    fixed=CLASSIC | {"qkv_bias": True, "post_norm": True, "tie_embeddings": True},
    only={"position_embedding_type": "absolute", "tie_word_embeddings": True, "is_decoder": False},
    heads={
        "masked_lm": (
            "BertForPreTraining",
            {
                "head": "cls.predictions",
                "head.transform": "cls.predictions.transform.dense",
                "head.norm": "cls.predictions.transform.LayerNorm",
                "head.pooler": "bert.pooler.dense",
                "head.next_sentence": "cls.seq_relationship",
            },
        ),
        "span_qa": ("BertForQuestionAnswering", {"head.out": "qa_outputs"}),
    },
)
DISTILBERT = Family(
    "DistilBERT",
    "DistilBertModel",
    TEXT_KEYS
    | {
        "dim": (768, "width"),
        "n_layers": (6, "layers"),
        "n_heads": (12, "heads"),
        "hidden_dim": (3072, "mlp_width"),
        "initializer_range": (0.02, "init_std"),
        "dropout": (0.1, "residual_dropout", "embedding_dropout"),
        "attention_dropout": (0.1, "attention_dropout"),
    },
    BERT_TABLES
    | {name: f"{name[:11]}_lin" for name in QKV}
    | {
        "layers": "transformer.layer",
        "attention.out": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "mlp.up": "ffn.lin1",
        "mlp.down": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    },
    (activation("activation", "gelu"),),
    is_lenient=True,
    heads_divide_width=True,
    prefix="distilbert.",
    fixed=CLASSIC
    | {"qkv_bias": True, "post_norm": True, "tie_embeddings": True, "norm_eps": 1e-12, "next_sentence": False},
    only={"tie_word_embeddings": True},
    heads={
        "masked_lm": (
            "DistilBertForMaskedLM",
            {"head": "vocab_projector", "head.transform": "vocab_transform", "head.norm": "vocab_layer_norm"},
        ),
        "span_qa": ("DistilBertForQuestionAnswering", {"head.out": "qa_outputs"}),
    },
    unread={
        "sinusoidal_pos_embds": "It only says how the stored positions began.",
        "tie_weights_": "transformers does not read it.",
        **dict.fromkeys(("qa_dropout", "seq_classif_dropout"), "It is dropout before a head, which ours lack."),
    },
    is_exported=False,
)
VIT = Family(
    "ViT",
    "ViTModel",
    ENCODER_KEYS
    | {
        "patch_size": (16, "image.patch"),
        "num_channels": (3, "image.channels"),
        "qkv_bias": (True, "qkv_bias"),
        "hidden_dropout_prob": (0.0, "residual_dropout", "embedding_dropout"),
        "attention_probs_dropout_prob": (0.0, "attention_dropout"),
    },
    BERT_BLOCK
    | {name: name.replace(".", ".attention.") for name in QKV}
    | {
        "patch_embedding": "embeddings.patch_embeddings.projection",
        "class_embedding.weight": "embeddings.cls_token",
        "position_embedding.weight": "embeddings.position_embeddings",
        "attention_norm": "layernorm_before",
        "mlp_norm": "layernorm_after",
        "final_norm": "layernorm",
    },
    (GELU, IMAGE),
    is_lenient=True,
    heads_divide_width=True,
    prefix="vit.",
    fixed=CLASSIC,
    heads={"image_classification": ("ViTForImageClassification", {"head.out": "classifier"})},
    unread=dict.fromkeys(("encoder_stride", "pooler_act", "pooler_output_size"), "It belongs to another head."),
)
