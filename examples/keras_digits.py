"""Trains a small convolutional network on scikit-learn's digits with Keras.

    python examples/keras_digits.py

It needs the `keras` extra and scikit-learn.
"""

import lazytpu.integrations.keras  # noqa: F401

# isort: split
import keras
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def main():
    keras.utils.set_random_seed(0)
    digits = load_digits()
    images = digits.images[..., None].astype("float32") / 16
    x, test_x, y, test_y = train_test_split(images, digits.target, train_size=1536, random_state=0)
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(16, 3, activation="relu"),
            layers.BatchNormalization(momentum=0.9),
            layers.Flatten(),
            layers.Dropout(0.1),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["acc"])
    model.fit(x, y, batch_size=64, epochs=4, verbose=2)
    _, accuracy = model.evaluate(test_x, test_y, batch_size=len(test_x), verbose=0)
    print(f"test accuracy: {accuracy:.3f}")


if __name__ == "__main__":
    main()
