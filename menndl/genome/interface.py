"""All that evolution may use of genomes. It never looks at their layers."""

from menndl.genome.backbones import BACKBONES, Backbone, is_transformer
from menndl.genome.family import Breedable, Child, GenomeFamily
from menndl.genome.fine_tunes import FineTuneFamily
from menndl.genome.genes import RANDOM_FILTERS, SHORTEST_SHRUNK_SIDE, SIMPLE, SPECTROGRAM_SIDE, Genome, Training, Trunk
from menndl.genome.random_filters import FILTER_COUNTS
from menndl.genome.transfer import HeadFamily, exact_head_macs

__all__ = [
    "BACKBONES",
    "FILTER_COUNTS",
    "RANDOM_FILTERS",
    "SHORTEST_SHRUNK_SIDE",
    "SIMPLE",
    "SPECTROGRAM_SIDE",
    "Backbone",
    "Breedable",
    "Child",
    "FineTuneFamily",
    "Genome",
    "GenomeFamily",
    "HeadFamily",
    "Training",
    "Trunk",
    "exact_head_macs",
    "is_transformer",
]
