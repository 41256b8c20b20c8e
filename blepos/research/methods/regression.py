"""Direct regression from RSSI to coordinates."""

from typing import ClassVar

from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LinearRegression
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVR

from blepos.research.methods.base import (
    Count,
    Estimator,
    Examples,
    Grid,
    OnLevels,
    Positive,
    Predict,
)


class Regression(OnLevels, frozen=True):
    """Any scikit-learn regressor, with its inputs and outputs scaled."""

    def regressor(self, seed: int) -> Estimator:
        """Return an unfitted scikit-learn regressor, seeded with `seed`."""
        raise NotImplementedError

    def learn(self, examples: Examples) -> Predict:
        regressor = make_pipeline(
            FunctionTransformer(examples.create_imputer()),
            StandardScaler(),
            TransformedTargetRegressor(self.regressor(examples.seed), transformer=StandardScaler()),
        )
        predict: Predict = regressor.fit(examples.rssi_dbm, examples.points).predict
        return predict


class Linear(Regression, frozen=True):
    def regressor(self, seed: int) -> Estimator:
        return LinearRegression()


class Mlp(Regression, frozen=True):
    layers: tuple[Count, ...] = (64,)
    epochs: Count = 500

    grid: ClassVar[Grid] = {"layers": ((8,), (16,), (64,), (256,))}

    def regressor(self, seed: int) -> Estimator:
        return MLPRegressor(hidden_layer_sizes=self.layers, max_iter=self.epochs, random_state=seed)


class Svr(Regression, frozen=True):
    c: Positive = 1.0

    grid: ClassVar[Grid] = {"c": (0.1, 0.3, 1.0, 3.0, 10.0)}

    def regressor(self, seed: int) -> Estimator:
        return MultiOutputRegressor(SVR(C=self.c))
