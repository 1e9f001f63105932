"""The families of pipelines that the plugin knows."""

from miles_core import Provider
from miles_plugin_diffusion.families.flux import Flux
from miles_plugin_diffusion.families.qwen_image import QwenImage
from miles_plugin_diffusion.families.sd3 import Sd3

SLOT = "diffusion_family"
PROVIDERS = [
    Provider("sd3", Sd3, default=True, help="Stable Diffusion 3 and 3.5."),
    Provider("flux", Flux, default=True, help="FLUX.1."),
    Provider("qwen_image", QwenImage, default=True, help="Qwen-Image."),
]
