"""Results as text for people."""

from ensemble.evaluation import EnsembleReport
from menndl.api.status import RunStatus
from menndl.api.supermodel_request import Measures, SupermodelReport
from menndl.durations import readable


def status_summary(status: RunStatus) -> str:
    rows = {
        "State": status.state + (f", training {status.running}" if status.running else ""),
        "Trained": f"{status.trained} in {status.generations} generation(s)"
        + (f", and {status.copies} retrained copies" if status.copies else ""),
        "Failed": str(status.failed),
        "Time": f"{readable(status.seconds)}, workers {status.utilisation:.1%} busy",
    }
    if best := status.best:
        rows["Best"] = (
            f"{best.id}, {best.validation_accuracy:.2%} on validation, "
            f"{best.parameters:,} parameters, {best.macs:,} multiply-adds"
        )
        rows["Genome"] = best.description
    return _table(rows | {failure.id: f"failed on {failure.host}: {failure.cause}" for failure in status.failures[-5:]})


def ensemble_summary(report: EnsembleReport) -> str:
    best = report.best_single
    rows = {
        f"Member {member.id}": f"weight {weight:.2f}, fitness {member.fitness:.4f}{_on_test(member.test_accuracy)}"
        for member, weight in zip(report.member_details, report.weights, strict=True)
    }
    rows["Best single network"] = f"{best.id}, fitness {best.fitness:.4f}{_on_test(best.test_accuracy)}"
    for name, value in (("Validation accuracy", report.validation_accuracy), ("Test accuracy", report.test_accuracy)):
        if value is not None:
            rows[name] = f"{value:.2%}"
    if split := report.measured_on:
        rows[f"Union accuracy ({split})"] = f"{report.union_accuracy:.2%}"
        rows[f"Diversity ({split})"] = f"{report.diversity:.4f}; over distinct pairs {report.pairwise_diversity:.4f}"
        rows[f"Log loss ({split})"] = f"{report.log_loss:.4f}; calibration error {report.calibration_error:.4f}"
    return _table(rows)


def supermodel_summary(report: SupermodelReport) -> str:
    def line(measures: Measures) -> str:
        scores = (("validation", measures.validation_accuracy), ("test", measures.test_accuracy))
        return (
            "".join(f"{value:.2%} on {split}, " for split, value in scores if value is not None)
            + f"{measures.macs:,} multiply-adds, {measures.parameters:,} parameters, "
            + f"{1000 * measures.seconds_per_image:.3g} ms an image"
        )

    return _table(
        {
            "Members": " ".join(report.members),
            "Method": f"recipe {report.recipe}, sparsity {report.sparsity:g}, tau {report.tau:g}, "
            f"selection {report.selection}",
            "Supermodel": line(report),
            "Ensemble": line(report.ensemble),
            "First member": line(report.first_member),
        }
    )


def _on_test(accuracy: float | None) -> str:
    return "" if accuracy is None else f", {accuracy:.2%} on test"


def _table(rows: dict[str, str]) -> str:
    width = max(map(len, rows))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in rows.items())
