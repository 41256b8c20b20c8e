"""A simulated house with nine zones, of which three have no anchor."""

import pytest

from tools.common.household import Household
from tools.common.motion_sensors import Family, assign_anchor_zones
from tools.common.sites import create_house_site


@pytest.fixture(scope="session")
def site():
    return assign_anchor_zones(create_house_site())


@pytest.fixture(scope="session")
def family():
    """Two people for eight hours. The first carries the only tag."""
    return Family.simulate(Household(create_house_site()), 8 * 3600, person_count=2)


@pytest.fixture(scope="session")
def dataset(family):
    return family.build_dataset()
