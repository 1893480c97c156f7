"""python build_feature_models.py FOLDER: saves small random models of images and of videos."""

import json
import sys
from pathlib import Path

import transformers as hf

SIZES = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


def main(folder):
    predictor = {"pred_hidden_size": 24, "pred_num_hidden_layers": 1, "pred_num_attention_heads": 2}
    models = {
        "vit": hf.ViTModel(hf.ViTConfig(**SIZES), add_pooling_layer=False),
        "clip": hf.CLIPModel(hf.CLIPConfig(text_config=SIZES, vision_config=SIZES)),
        "videomae": hf.VideoMAEModel(hf.VideoMAEConfig(**SIZES, image_size=32, num_frames=4)),
        "vjepa2": hf.VJEPA2Model(hf.VJEPA2Config(**SIZES, **predictor, crop_size=32, frames_per_clip=8)),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
        settings = json.dumps({"image_mean": [0.5] * 3, "image_std": [0.25] * 3})
        (folder / name / f"{'video_' * (name == 'vjepa2')}preprocessor_config.json").write_text(settings)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
