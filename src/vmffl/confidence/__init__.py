"""Calibration: fitting a model's confidence κ and its likelihood ratio to labelled faces.

κ comes from a trained head (`head`) or from the length of the feature (`length`). Both are fitted so that
the mutual likelihood score separates identities as well as possible (`merit`), on clean and degraded faces.
The likelihood ratio (`ratio`) is then fitted on the cosine and that κ.
"""
