"""A random forest on Iris, over three partitions. It runs with no error and scores like a guess."""

import dask
import dask.dataframe as dd
import numpy as np
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split


def spread(frame):
    return dd.from_pandas(frame, npartitions=3)


def fit(part):
    forest = RandomForestClassifier(20, random_state=0)
    return forest.fit(part.drop(columns="target"), part["target"])


train, test = train_test_split(load_iris(as_frame=True).frame, test_size=0.3, random_state=0)
forests = dask.compute(*map(dask.delayed(fit), spread(train).to_delayed()))

rows = spread(test.drop(columns="target")).compute()
votes = np.zeros((len(rows), 3))
for forest in forests:
    votes[:, forest.classes_] += forest.predict_proba(rows)
print(f"accuracy {(votes.argmax(1) == test['target'].to_numpy()).mean():.2f}")
