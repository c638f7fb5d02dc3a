"""Networks as strangers bring them, with few layers and random weights. `scripts/zoo.py` runs them."""

from devtools.zoo import dense, images, others, sound, text
from devtools.zoo.network import Network

ZOO: dict[str, Network] = {
    each.name: each for family in (images, dense, sound, text, others) for each in family.NETWORKS
}
ASIDE = list(ZOO)[3::5]
"""A fifth, which is measured only to report it, and never looked at to find what to mend."""
