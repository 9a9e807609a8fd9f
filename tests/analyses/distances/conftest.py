from tests.pipeline.sources.conftest import sections, study_inputs

__all__ = ["sections", "study_inputs"]
