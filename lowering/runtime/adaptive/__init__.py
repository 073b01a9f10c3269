"""Learning variants from real calls, for `optimize` and `torch.compile`.

stand_in         what takes the place of `forward`, and when a call must be eager's
site             the variants of one module or graph, and what a call does when none takes it
budget           the bounds on how often a site is built
module_site      the site of a module: tracing it, and following its changes
learned          one variant, tried so that a miss leaves no trace
forms            what calls have in common, and which of their sizes and numbers change
outside_effects  stopping a trace before the model does what a graph cannot repeat
turns            keeping eager calls apart from the runs that a build undoes
tally            the counts that a site keeps, which `statistics` shows
"""
