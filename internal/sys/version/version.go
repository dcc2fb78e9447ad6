// Package version names this build.
package version

// Version is a semantic version, as Nomad requires of a plugin. A release's build may set another.
var Version = "0.1.0"
