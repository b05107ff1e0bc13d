"""Print the sizes of the top rung's networks for large budgets. Nothing is trained: the GPU's speed is assumed."""

from menndl.evolution.plan import Planner
from menndl.evolution.policy import Ladder, Promotions
from menndl.genome.cnn import CnnFamily
from menndl.genome.space import Problem
from menndl.settings import Settings
from menndl.store.trial import Speed
from menndl.support.units import readable

# A step of 128 images costs 4 ms, plus its multiply-adds at the rate of a ResNet-50 that trains 2,000 images a second.
GPU = Speed(0.004 / 128, 1 / (2000 * 4.1e9))
DATA = {"CIFAR-10": ((3, 32, 32), 10, 45_000, 15_000), "ImageNet": ((3, 224, 224), 1000, 1_276_000, 55_000)}


def main() -> None:
    print("| Data | GPUs | Time | Multiply-adds | Epochs | Layers |\n" + "|---" * 6 + "|")
    for name, (shape, classes, images, scored) in DATA.items():
        for gpus, hours in ((8, 1), (768, 2), (768, 24)):
            settings = Settings(seed=0)
            genomes = CnnFamily(Problem(shape, classes, settings.searched_space()), images)
            top_rung = (1 - 1 / Ladder.GROWTH) * 3600 * hours * gpus
            plan = Planner(settings, genomes, images, gpus, scored).sized_for(top_rung / Promotions.MOST_IN_A_RUNG, GPU)
            design = next(genomes.limited_to(plan.largest_macs).designs(plan.macs, plan.epochs, timed=True))
            macs = f"{genomes.express(design).cost().macs / 1e9:.2f}G"
            cells = name, gpus, readable(3600 * hours), macs, f"{plan.epochs:,.0f}", design.depth
            print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
