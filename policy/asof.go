package policy

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

var (
	dateLayouts  = []string{"2006-1-2", "2006/1/2", "2006.1.2", "20060102", "2 January 2006", "2 Jan 2006", "2-Jan-2006", "January 2 2006", "Jan 2 2006"}
	clockLayouts = []string{"T15:04:05", "T15:04", " 15:04:05", " 15:04", "T150405"}
	zoneLayouts  = []string{"Z07:00", "Z0700", "Z07", " Z07:00", " Z0700", " Z07", " UTC", " GMT", " -0700 UTC"}
	// These are the forms of git log and of date -R.
	toolLayouts = []string{"Mon Jan 2 15:04:05 2006 -0700", "Mon 2 Jan 2006 15:04:05 -0700"}

	yearLast = lazy.Regexp(`^\d{1,2}[-/.]\d{1,2}[-/.]\d{2,4}\b`)
)

// parseAsOf reads a time with its zone, or a date, which stands for its start in UTC.
func parseAsOf(typed string) (time.Time, error) {
	text := strings.Join(strings.Fields(strings.ToUpper(strings.ReplaceAll(typed, ", ", " "))), " ")
	exact, zoneless := slices.Concat(dateLayouts, toolLayouts), []string(nil)
	for _, date := range dateLayouts {
		for _, clock := range clockLayouts {
			zoneless = append(zoneless, date+clock)
			for _, zone := range zoneLayouts {
				exact = append(exact, date+clock+zone)
			}
		}
	}
	parse := func(layouts []string) (time.Time, bool) {
		for _, layout := range layouts {
			if t, err := time.Parse(layout, text); err == nil {
				return t.UTC(), true
			}
		}
		return time.Time{}, false
	}

	t, ok := parse(exact)
	_, lacksZone := parse(zoneless)
	problem := "is not a date or a time"
	switch {
	case ok && t.Year() >= 1990 && t.Year() <= 9999:
		return t, nil
	case ok:
		problem = "is not in the years from 1990 to 9999"
	case lacksZone:
		problem = "is ambiguous, since it has no time zone"
	case yearLast.MatchString(text):
		problem = "is ambiguous, since the day and the month could be in either order"
	}
	return time.Time{}, fmt.Errorf(`%s %s: write "2026-03-01" or "2026-03-01T12:00:00Z", with the quotes in HCL`, message.Quote(typed), problem)
}

// parseRegistries reads the block's date and mirrors.
func (s EgressSpec) parseRegistries(at location) (asOf time.Time, mirrors []plan.Registry) {
	if s.AsOf != "" {
		var err error
		asOf, err = parseAsOf(s.AsOf)
		at.field("as_of").report(err)
	}
	for at, entry := range each(at.field("mirrors"), s.Mirrors) {
		mirror, err := plan.ParseMirror(entry)
		at.report(err)
		if err == nil {
			mirrors = append(mirrors, mirror)
		}
	}
	return asOf, mirrors
}

// applyRegistries adds the profile's mirrors to the job's, and holds the job to the profile's date.
func (d decision) applyRegistries(at location, e *plan.Egress) {
	own := slices.DeleteFunc(e.Mirrors, func(r plan.Registry) bool { return slices.Contains(d.profile.Mirrors, r) })
	e.Mirrors = slices.Concat(d.profile.Mirrors, own)
	latest := d.profile.AsOf
	if latest.IsZero() {
		return
	}
	if e.AsOf.IsZero() {
		e.AsOf = latest
	} else if e.AsOf.After(latest) {
		d.refuse(at.field("as_of"), e.AsOfText(), "egress.as_of", latest.Format(time.RFC3339Nano))
	}
	// Another protocol's paths on such a host could be a way around the operator's date.
	for _, mirror := range own {
		if len((plan.Egress{Mirrors: d.profile.Mirrors}).RegistriesAt(mirror.Endpoint())) > 0 {
			at.field("mirrors").reportf("%s is on the host of a registry that the profile's egress.as_of covers: only the operator can add it", message.Quote(mirror.String()))
		}
	}
}
