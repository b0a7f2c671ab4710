"""The default classifier beside scikit-learn's RBF SVC, on flattened images."""

import time

import numpy as np
from sklearn.svm import SVC

from deepkernel import datasets
from deepkernel.estimators import DeepRKHMClassifier


def scores(data):
    X, X_test = (images.reshape(len(images), -1) for images in (data.X_train, data.X_test))
    start = time.perf_counter()
    ours = DeepRKHMClassifier().fit(X, data.y_train)
    seconds = time.perf_counter() - start
    models = ours, *(SVC(C=C).fit(X, data.y_train) for C in (1, 10))
    accuracies = [model.score(X_test, data.y_test) for model in models]
    return *accuracies, ours.predict_proba(X_test).max(axis=1).mean(), seconds


def main():
    sets = {
        "digits, mean of 3 splits": [datasets.digits(seed=seed) for seed in range(3)],
        "MNIST-5k": [datasets.mnist_5k()],
    }
    print("| Data | deepkernel | SVC | SVC, C=10 | Our mean confidence | Seconds |")
    print("|---" * 6 + "|")
    for name, splits in sets.items():
        *shares, seconds = np.mean(list(map(scores, splits)), axis=0)
        print(f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} | {seconds:.0f} |")
