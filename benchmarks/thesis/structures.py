"""Section 5.1 of the thesis: trees beside DAGs. Each experiment yields records for one `Trial`."""

import time
import timeit

import credalpc as cp
from benchmarks.thesis.measures import outcome
from benchmarks.thesis.trial import cross_entropy

#: The thesis's Table 5.2: nodes, sums, products, leaves, weights, and seconds for the test rows' robustness.
PUBLISHED_COLUMNS = ("nodes", "sums", "products", "leaves", "weights", "seconds")
PUBLISHED = {
    ("authent", "Tree"): (33, 3, 8, 22, 8, 21),
    ("authent", "CD-Tree"): (40, 5, 11, 24, 11, 27),
    ("authent", "CD-DAG"): (43, 11, 22, 10, 18, 25),
    ("diabetes", "Tree"): (29, 2, 5, 22, 5, 11),
    ("diabetes", "CD-Tree"): (39, 3, 7, 29, 6, 14),
    ("diabetes", "CD-DAG"): (51, 11, 22, 18, 18, 18),
    ("gesture", "Tree"): (779, 57, 180, 542, 180, 3478),
    ("gesture", "CD-Tree"): (924, 55, 162, 707, 162, 4096),
    ("gesture", "CD-DAG"): (491, 36, 130, 325, 170, 2017),
    ("robot", "Tree"): (752, 5, 34, 713, 34, 2060),
    ("robot", "CD-Tree"): (763, 5, 34, 724, 34, 2145),
    ("robot", "CD-DAG"): (165, 21, 44, 100, 36, 440),
    ("texture", "Tree"): (935, 12, 33, 890, 33, 2557),
    ("texture", "CD-Tree"): (936, 12, 33, 891, 33, 2550),
    ("texture", "CD-DAG"): (507, 12, 44, 451, 22, 1506),
}


def _weight_count(root):
    """What the thesis calls parameters: the weights of the sums, without those of the leaves."""
    nodes, stack = set(), [root]
    while stack:
        nodes.add(node := stack.pop())
        stack += set(node.children) - nodes
    return sum(node.weights.size for node in nodes if isinstance(node, cp.Sum | cp.Mix))


def _seconds(classifier, X):
    """Processor time for the robustness of an array's rows, once kernels are compiled and the query planned."""
    circuit, rows = classifier.circuit_, X.assign(**{classifier.target_: float("nan")}).to_numpy()
    circuit.n_jobs = 1
    return min(
        timeit.repeat(
            lambda: circuit.robustness(rows, classifier.target_), timer=time.process_time, number=1, repeat=4
        )
    )


def sizes(trial):
    """Each model's size, and the time for the robustness of the test rows."""
    for name, classifier in trial.models.items():
        circuit = classifier.circuit_
        yield {
            "model": name,
            **circuit.stats(),
            "weights": _weight_count(circuit.root()),
            "seconds": _seconds(classifier, trial.scaled[2]),
        }


def filters(trial):
    """Each model's accuracy on the rows that each model finds robust, its own included."""
    *_, X, y = trial.scaled
    correct = {name: classifier.predict(X) == y for name, classifier in trial.models.items()}
    for judge, classifier in trial.models.items():
        robustness = classifier.robustness(X)
        for name, right in correct.items():
            yield {"model": name, "filter": judge, **outcome(right, robustness)}


def losses(trial):
    """Accuracy with the loss swapped: the thesis fits its trees by likelihood, and its DAG by cross-entropy."""
    X, y, X_test, y_test = trial.scaled
    tree, dag = trial.models["CD-Tree"], trial.models["CD-DAG"]
    for name, loss, classifier in (
        ("CD-Tree", "likelihood", tree),
        ("CD-Tree", "cross-entropy", trial.fit(X, y, structure=tree.structure, training=cross_entropy(10))),
        ("CD-DAG", "likelihood", trial.fit(X, y, structure=dag.structure, training=cp.EM(20))),
        ("CD-DAG", "cross-entropy", dag),
    ):
        yield {"model": name, "loss": loss, "accuracy": classifier.score(X_test, y_test)}
