"""The search as a scikit-learn classifier. It needs no `__main__` guard, and the same lines work in a notebook."""

from sklearn.datasets import load_digits
from sklearn.model_selection import cross_val_score

import menndl

digits = load_digits()
classifier = menndl.Classifier(networks=2, seed=0)
print("Accuracy in each fold:", cross_val_score(classifier, digits.images, digits.target, cv=3))

classifier.set_params(out="runs").fit(digits.images, digits.target)
print("Predictions:", classifier.predict(digits.images[:10]))
print(menndl.networks(classifier.run_).sort_values("fitness")[["id", "fitness", "macs", "depth"]])
