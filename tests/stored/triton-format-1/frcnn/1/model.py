from frcnn.runtime.serving import TritonPythonModel
