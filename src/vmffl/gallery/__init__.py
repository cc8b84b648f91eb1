"""Open-set 1:N identification. The public class is `vmffl.Gallery`, in `gallery`.

A gallery has three parts: its faces (`enrolled`), their templates (`search`) and its threshold (`threshold`).
"""
