"""A NumPy network learns handwritten digits, with its optimizer on the service.

Start `gradwire serve` first, or name another service in GRADWIRE_URL. Needs scikit-learn.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from gradwire import Client

STEPS, BATCH_SIZE = 600, 64


def load_data():
    """Training and held-out images, then their labels."""
    images, labels = load_digits(return_X_y=True)
    return train_test_split(images / 16, labels, test_size=0.2, random_state=0)


def initial_params(rng, inputs=64, hidden=64, classes=10):
    return {
        "hidden.weight": rng.normal(0, (2 / inputs) ** 0.5, (inputs, hidden)),
        "hidden.bias": np.zeros(hidden),
        "output.weight": rng.normal(0, (1 / hidden) ** 0.5, (hidden, classes)),
        "output.bias": np.zeros(classes),
    }


def forward(params, images):
    hidden = np.maximum(images @ params["hidden.weight"] + params["hidden.bias"], 0)
    return hidden, hidden @ params["output.weight"] + params["output.bias"]


def loss_and_gradients(params, images, labels):
    """The mean cross-entropy, and its gradient by backpropagation."""
    hidden, logits = forward(params, images)
    log_probabilities = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    targets = np.eye(logits.shape[1])[labels]
    output_error = (np.exp(log_probabilities) - targets) / len(labels)
    hidden_error = output_error @ params["output.weight"].T * (hidden > 0)
    return -(targets * log_probabilities).sum() / len(labels), {
        "hidden.weight": images.T @ hidden_error,
        "hidden.bias": hidden_error.sum(axis=0),
        "output.weight": hidden.T @ output_error,
        "output.bias": output_error.sum(axis=0),
    }


def accuracy(params, images, labels):
    return (forward(params, images)[1].argmax(axis=1) == labels).mean()


def main():
    rng = np.random.default_rng(0)
    images, held_out_images, labels, held_out_labels = load_data()
    params = initial_params(rng)
    with Client() as client:
        session = client.create(
            params,
            optimizer={"name": "adamw", "lr": 0.02},
            schedule={"name": "cosine", "total_steps": STEPS, "warmup_steps": 20},
            groups=[{"match": ["*.bias"], "weight_decay": 0}],
        )
        for _ in range(STEPS):
            batch = rng.choice(len(labels), BATCH_SIZE, replace=False)
            loss, grads = loss_and_gradients(params, images[batch], labels[batch])
            reply = session.update(params, grads, loss=loss)  # Changes params in place.
            if reply.step % 100 == 0:
                print(f"step {reply.step}: loss {loss:.4f}, lr {reply.lr:.4f}")
        session.delete()
    print(f"Held-out accuracy: {accuracy(params, held_out_images, held_out_labels):.1%}")


if __name__ == "__main__":
    main()
