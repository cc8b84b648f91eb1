"""The files and HTML reports of clusters and audits, and the thumbnails that every report shows."""
