"""Print the plans for large budgets. Nothing is trained: the GPU's speed is assumed."""

from menndl.evolution.plan import Planner, TimeLimit
from menndl.genome.cnn import CnnFamily
from menndl.genome.space import Problem
from menndl.settings import Settings
from menndl.store.trial import Speed
from menndl.support.units import readable, readable_size

# A step of 128 images costs 4 ms, plus its multiply-adds at the rate of a ResNet-50 that trains 2,000 images a second.
GPU = Speed(0.004 / 128, 1 / (2000 * 4.1e9))
DATA = {"CIFAR-10": ((3, 32, 32), 10, 45_000, 15_000), "ImageNet": ((3, 224, 224), 1000, 1_276_000, 55_000)}


def main() -> None:
    print("| Data | GPUs | Time | Explored | Finalists | Layers | Disk |\n" + "|---" * 7 + "|")
    for name, (shape, classes, images, scored) in DATA.items():
        for gpus, hours in ((8, 1), (768, 2), (768, 24)):
            settings = Settings(seed=0)
            genomes = CnnFamily(Problem(shape, classes, settings.searched_space()), images)
            planner = Planner(settings, genomes, images, gpus, scored)
            plan = planner.plan(0, None, TimeLimit(3600 * hours, GPU, scored))
            last = plan.finals or plan
            design = next(genomes.limited_to(plan.largest_macs).designs(plan.macs, plan.epochs, timed=True))
            finalist = genomes.limited_to(last.largest_macs).scale(design, last.macs, regularise=False)
            explored, final = (
                f"{each.networks:,} of {genomes.express(genome).cost().macs / 1e9:.2f}G for {each.epochs:.0f} epochs"
                for each, genome in ((plan, design), (last, finalist))
            )
            disk = readable_size(planner.expected_bytes(plan, 0))
            cells = name, gpus, readable(3600 * hours), explored if plan.finals else "none", final, finalist.depth, disk
            print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
