"""Folders in which each file is an element, such as a folder of images."""
