"""The import paths of the built-in workflows. The core reads them through `marl.plugins.workflows`."""

WORKFLOWS = {
    "mars": "marl.workflows.mars:mars",
    "single": "marl.workflows.single:single",
    "direct": "marl.workflows.direct:direct",
    "graph": "marl.workflows.graph:graph",
    "routed": "marl.workflows.routed:routed",
    "verifiers": "marl.workflows.verifiers.workflow:run_environment",
}
"""By value of the setting `workflow`."""

REFINEMENT_WRAPPER = "marl.workflows.refine.runner:RefinementWrapper"
"""The `WorkflowWrapper` that is constructed from the `refine` settings."""
