"""Where transformers keeps the parts of the encoder layers that several media families share."""

from typing import Any

from pipeline.backends.specs import EncoderLayers, PreNormLayer


def siglip_layers(layers: Any) -> EncoderLayers:
    return {
        layer: PreNormLayer(
            attention_norm=layer.layer_norm1,
            qkv=(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
            output=layer.self_attn.out_proj,
            mlp_norm=layer.layer_norm2,
            up=layer.mlp.fc1,
            activation=layer.mlp.activation_fn,
            down=layer.mlp.fc2,
            heads=layer.self_attn.num_heads,
        )
        for layer in layers
    }


def whisper_layers(layers: Any) -> EncoderLayers:
    return {
        layer: PreNormLayer(
            attention_norm=layer.self_attn_layer_norm,
            qkv=(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
            output=layer.self_attn.out_proj,
            mlp_norm=layer.final_layer_norm,
            up=layer.fc1,
            activation=layer.activation_fn,
            down=layer.fc2,
            heads=layer.self_attn.num_heads,
            scales_queries=True,
        )
        for layer in layers
    }
