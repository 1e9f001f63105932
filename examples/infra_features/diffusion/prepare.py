"""Make a tiny Stable Diffusion 3 that draws a square of the prompt's colour, but in any corner.

python prepare.py FOLDER
"""

import sys

import diffusers
import torch
import transformers
from squares import PICTURES, PROMPTS
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["<pad>", "<unk>", "red", "green", "blue", "top", "bottom", "left", "right", "<eos>"]
EOS, PROMPT_TOKENS = len(WORDS) - 1, 4
SIZES = {"vocab_size": len(WORDS), "hidden_size": 16, "intermediate_size": 32}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2}


def tokenizer(length=PROMPT_TOKENS):
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(single="$A <eos>", special_tokens=[("<eos>", EOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", model_max_length=length
    )


def clip(kind=transformers.CLIPTextModelWithProjection):
    config = transformers.CLIPTextConfig(**SIZES, projection_dim=16, bos_token_id=0, pad_token_id=0, eos_token_id=EOS)
    return kind(config).eval()


def t5():
    config = transformers.T5Config(vocab_size=len(WORDS), d_model=32, d_ff=32, d_kv=8, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config).eval()


def vae(scaling_factor=1.0, shift_factor=0.0):
    """With one block, a latent has the size of its image."""
    sizes = {"block_out_channels": (16,), "latent_channels": 4, "norm_num_groups": 1, "mid_block_add_attention": False}
    return diffusers.AutoencoderKL(**sizes, scaling_factor=scaling_factor, shift_factor=shift_factor)


def random_sd3(most_patches=4):
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=32,
        caption_projection_dim=64,
        pooled_projection_dim=32,
        pos_embed_max_size=most_patches,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    texts = clip(), tokenizer(), clip(), tokenizer(), t5(), tokenizer()
    return diffusers.StableDiffusion3Pipeline(transformer, scheduler, vae(), *texts)


def fit(model, loss, steps, lr):
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = lr * min((step + 1) / 20, 1 - step / steps)
        optimizer.zero_grad()
        loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def pretrained():
    torch.manual_seed(0)
    pipeline, pictures = random_sd3(), torch.from_numpy(PICTURES).permute(0, 3, 1, 2) / 127.5 - 1

    def reconstruction():
        noisy = pictures + 0.1 * torch.randn_like(pictures)
        return (pipeline.vae(noisy).sample - noisy).square().mean()

    fit(pipeline.vae, reconstruction, 200, 5e-3)
    with torch.no_grad():
        latents = pipeline.vae.encode(pictures).latent_dist.mode()
        tokens, _, pooled, _ = pipeline.encode_prompt(PROMPTS, None, None, max_sequence_length=PROMPT_TOKENS)
    pipeline.vae.register_to_config(shift_factor=float(latents.mean()), scaling_factor=float(1 / latents.std()))
    latents = (latents - latents.mean()) / latents.std()

    def flow_matching():
        asked, sigmas = torch.randint(len(PROMPTS), (32,)), torch.randn(32).add(1).sigmoid()
        clean = latents[asked // 4 * 4 + torch.randint(4, (32,))]
        noise = torch.randn_like(clean)
        noisy = torch.lerp(clean, noise, sigmas.view(-1, 1, 1, 1))
        velocity = pipeline.transformer(noisy, tokens[asked], pooled[asked], 1000 * sigmas).sample
        return (velocity - (noise - clean)).square().mean()

    fit(pipeline.transformer, flow_matching, 500, 3e-3)
    return pipeline


if __name__ == "__main__":
    (folder,) = sys.argv[1:]
    pretrained().save_pretrained(folder)
    print(f"The pipeline is in {folder}.")
