"""Trains a small vision transformer on scikit-learn's digits with Hugging Face's Trainer.

    python examples/transformers_digits.py

It needs the `transformers` extra and scikit-learn.
"""

import tempfile

import torch
import transformers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import lazytpu.integrations.transformers  # noqa: F401


def accuracy(result):
    return {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()}


def main():
    transformers.set_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1
    samples = [
        {"pixel_values": image, "labels": int(label)}
        for image, label in zip(images, digits.target, strict=True)
    ]
    train, test = train_test_split(samples, train_size=1536, random_state=0)
    config = transformers.ViTConfig(
        image_size=8,
        patch_size=4,
        num_channels=1,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=4,
        initializer_range=0.1,
        num_labels=10,
    )
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            bf16=True,
            learning_rate=5e-3,
            num_train_epochs=6,
            per_device_train_batch_size=64,
            per_device_eval_batch_size=len(test),
            logging_strategy="epoch",
            report_to="none",
        )
        model = transformers.ViTForImageClassification(config)
        trainer = transformers.Trainer(model, args, train_dataset=train, compute_metrics=accuracy)
        trainer.train()
        print(f"test accuracy: {trainer.evaluate(test)['eval_accuracy']:.3f}")


if __name__ == "__main__":
    main()
