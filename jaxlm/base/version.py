"""The version of jaxlm. The build reads it from here."""

VERSION = "0.1.0"
