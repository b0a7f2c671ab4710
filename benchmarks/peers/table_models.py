"""The strongest defaults for tables that need no pretraining. Each takes a frame or an array."""

import joblib
import pandas as pd


def _text_columns(X):
    return list(X.select_dtypes(exclude="number").columns)


def catboost(X, y, classify=False):
    from catboost import CatBoostClassifier, CatBoostRegressor

    text = _text_columns(pd.DataFrame(X))

    def prepared(X):
        return pd.DataFrame(X).fillna(dict.fromkeys(text, "missing"))

    model = (CatBoostClassifier if classify else CatBoostRegressor)(
        cat_features=text, thread_count=joblib.cpu_count(), verbose=0, allow_writing_files=False
    ).fit(prepared(X), y)
    return lambda X: (model.predict_proba if classify else model.predict)(prepared(X))


def realmlp(X, y, classify=False):
    """Its label smoothing, and its stopping on the error rate, would both cost it log loss."""
    from pytabkit import RealMLP_TD_Classifier, RealMLP_TD_Regressor

    text = _text_columns(pd.DataFrame(X))
    fills = {**pd.DataFrame(X).median(numeric_only=True), **dict.fromkeys(text, "missing")}

    def prepared(X):
        return pd.DataFrame(X).fillna(fills).astype(dict.fromkeys(text, "category"))

    options = {"n_threads": joblib.cpu_count(), "random_state": 0, "device": "cpu"}
    if classify:
        model = RealMLP_TD_Classifier(use_ls=False, val_metric_name="cross_entropy", **options)
    else:
        model = RealMLP_TD_Regressor(**options)
    model.fit(prepared(X), y)
    return lambda X: (model.predict_proba if classify else model.predict)(prepared(X))
