"""Annotation and detection file formats. Nothing here imports torch.

To add an annotation format, subclass `base.AnnotationFormat` and list it in `dispatch.FORMATS`.
"""
