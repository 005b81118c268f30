"""Write the tests' tiny ONNX recognisers, with random weights, by the converters that people use.

Run it through `make converter-fixtures`, which installs TensorFlow in an environment of its own.
"""

from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx
import onnxsim
import tensorflow as tf
import tf2onnx
from keras import layers
from onnxconverter_common import float16

FOLDER = Path(__file__).parent.parent / "tests/fixtures/converters"
SIDE = 32


def convolutional(faces: Any) -> Any:
    """The layers of Keras's ArcFace, FaceNet and GhostFaceNet ports."""
    x = layers.Conv2D(8, 3, strides=2, padding="same")(faces)
    x = layers.PReLU(shared_axes=[1, 2])(layers.BatchNormalization()(x))
    for pool in (layers.MaxPooling2D, layers.AveragePooling2D):
        for activation in ("hard_swish", "elu"):
            y = layers.SeparableConv2D(8, 3, padding="same", activation=activation)(x)
            gate = layers.Dense(8, activation="sigmoid")(layers.GlobalAveragePooling2D()(y))
            x = x + y * layers.Reshape((1, 1, 8))(gate)
        x = pool(3, strides=2, padding="same")(x)
    x = layers.BatchNormalization()(layers.Dense(16)(layers.Flatten()(x)))
    return layers.UnitNormalization()(x)


def transformer(faces: Any) -> Any:
    x = layers.Reshape((64, 8))(layers.Conv2D(8, 4, strides=4)(faces))
    for _ in range(2):
        y = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(2, 4)(y, y)
        # tf2onnx cannot convert Keras's exact GELU.
        y = keras.ops.gelu(layers.Dense(16)(layers.LayerNormalization()(x)), approximate=True)
        x = x + layers.Dense(8)(y)
    return layers.Dense(16)(layers.GlobalAveragePooling1D()(x))


def converted(design: Any, opset: int) -> Any:
    faces, rng = keras.Input((SIDE, SIDE, 3)), np.random.default_rng(0)
    model = keras.Model(faces, design(faces))
    for weight in model.weights:
        values = rng.normal(0, 0.25, weight.shape)
        weight.assign(values**2 + 0.5 if "variance" in weight.name else values)
    signature = [tf.TensorSpec((None, SIDE, SIDE, 3), name="input")]
    function = tf.function(lambda batch: model(batch, training=False))
    return tf2onnx.convert.from_function(function, signature, opset=opset)[0]


def main() -> None:
    models = {"keras": converted(convolutional, 13), "keras-attention": converted(transformer, 15)}
    shape = {"input": [1, SIDE, SIDE, 3]}
    models["onnxsim"] = onnxsim.simplify(models["keras-attention"], overwrite_input_shapes=shape)[0]
    models["float16"] = float16.convert_float_to_float16(models["keras"], keep_io_types=True)
    FOLDER.mkdir(exist_ok=True)
    for name, model in models.items():
        onnx.save(model, FOLDER / f"{name}.onnx")


if __name__ == "__main__":
    main()
