"""BERT: learnt positions and token types, and a layer norm after each residual sum. Also RoBERTa."""

from dataclasses import replace

from pipeline.errors import Refusal
from pipeline.models.families.encoders.family import EncoderFamily
from pipeline.models.text_encoder.spec import BranchNorms, EncoderMlpSpec, EncoderSpec, SelfAttentionSpec, TableSpec


class Bert(EncoderFamily):
    has_token_types = True

    def encoder(self) -> EncoderSpec:
        config = self.config
        if (positions := getattr(config, "position_embedding_type", None) or "absolute") != "absolute":
            raise Refusal(f"The encoder's position_embedding_type is {positions}, and only absolute is supported.")
        types = TableSpec("embeddings.token_type_embeddings", config.type_vocab_size) if self.has_token_types else None
        return EncoderSpec(
            tokens="embeddings.word_embeddings",
            layer_list="encoder.layer",
            layers=self.layers,
            embedding_norm="embeddings.LayerNorm",
            positions=TableSpec("embeddings.position_embeddings", config.max_position_embeddings),
            token_types=types,
        )

    def attention(self, index: int) -> SelfAttentionSpec:
        qkv = "attention.self.query", "attention.self.key", "attention.self.value"
        norms = BranchNorms(of_sum="attention.output.LayerNorm")
        return SelfAttentionSpec(self.full_attention, qkv, "attention.output.dense", norms)

    def mlp(self) -> EncoderMlpSpec:
        size, norms = self.config.intermediate_size, BranchNorms(of_sum="output.LayerNorm")
        return EncoderMlpSpec(size, self.activation, ("intermediate.dense",), "output.dense", norms)


class Roberta(Bert):
    """Also XLM-R and CamemBERT. Positions start after the padding token's id, so fewer tokens fit."""

    @property
    def padding_token(self) -> int:
        return int(self.config.pad_token_id)

    @property
    def context_length(self) -> int:
        return super().context_length - self.padding_token - 1

    def encoder(self) -> EncoderSpec:
        return replace(super().encoder(), padding_token=self.padding_token)
