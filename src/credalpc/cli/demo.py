"""``credalpc demo``."""

import textwrap

import credalpc
from credalpc.cli.console import say, show_table, working
from credalpc.cli.evaluate import show_measures
from credalpc.cli.info import describe_fit


def demo() -> None:
    """Fit, evaluate and predict on a bundled table."""
    from sklearn.datasets import load_breast_cancer
    from sklearn.model_selection import train_test_split

    from credalpc.evaluation import evaluate

    data = load_breast_cancer(as_frame=True)
    y = data.target.map(dict(enumerate(data.target_names.tolist()))).rename("diagnosis")
    X, X_test, y, y_test = train_test_split(data.data, y, test_size=0.3, stratify=y, random_state=0)
    say(f"Fitting on {len(X)} rows of the Wisconsin breast cancer table, with {X.shape[1]} columns.")
    with working() as bar:
        bar("Fitting")
        model = credalpc.CredalClassifier(random_state=0).fit(X, y, progress=bar)
        result = evaluate(model, X_test, y_test, progress=bar)
    describe_fit(model)
    say()
    say(f"On {len(X_test)} other rows:")
    show_measures(result)
    say()
    say("Predictions, from the most robust to the least:")
    table = result.decisions.assign(truth=result.truth).sort_values(
        "robustness", ascending=False, kind="stable"
    )
    rows = [("truth", "prediction", "probability", "bounds", "set", "robustness", "decision")]
    for row in table.iloc[[0, len(table) // 2, -20, -5, -2, -1]].itertuples():
        decision = row.decision or f"deferred: {row.reason}"
        bounds, members = f"[{row.lower:.3f}, {row.upper:.3f}]", "|".join(row.set)
        probability, robustness = f"{row.probability:.3f}", f"{row.robustness:.3g}"
        rows.append((row.truth, row.prediction, probability, bounds, members, robustness, decision))
    show_table(rows, right=[2, 5])
    say()
    print(textwrap.fill(f"The least robust row. {next(iter(result.weakest.values()))}", 100))
    say()
    say("With a table of your own:")
    say("  credalpc fit train.csv --target COLUMN -o my.model")
    say("  credalpc evaluate my.model test.csv --report report.html")
    say("  credalpc predict my.model new.csv -o decisions.csv")
