"""Open-set 1:N identification. The public class is `vmffl.Gallery`, in `gallery`.

A gallery has three parts: its faces (`enrolled`), their templates (`search`) and its threshold (`threshold`).
`identities` decides whose a new face is, and `conflicts` checks that against the faces.
"""
