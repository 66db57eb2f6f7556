"""`syncctl report`: what a maintainer needs in order to mend a fault without the hardware."""
