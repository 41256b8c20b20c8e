"""The method for a site with zones only.

links        each link's report interval, smoothed RSSI, detections and missed detections
offsets      each anchor's RSSI offset
proximity    zone probabilities from the anchors' zones, which need no training
mixture      the trained components of each zone
observation  the likelihood of a step under each component
motion       the transitions between components; `adjacency` supplies the floor plan's part
innovation   the weight of a step, which is low while the tag is stationary
filter       the belief over the components, the tag's gain, and dead anchors
selection    the published zone and its probability
estimator    assembles these parts for one model; `positioner` runs them for the pipeline
"""

from blepos.methods.zones import positioner as positioner  # registers itself
