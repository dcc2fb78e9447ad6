//go:build e2e

package broker_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// pgxProgram is where an image has this test's own binary, which there runs usePgx.
// Its argument is the size of the longest value to send.
const pgxProgram = "/usr/bin/pgx"

func usePgx(ctx context.Context) error {
	var db *pgx.Conn
	for _, mode := range []string{"?sslmode=require", "?sslmode=verify-full", ""} {
		var err error
		db, err = pgx.Connect(ctx, "postgres://db.test/orders"+mode)
		if err != nil {
			return err
		}
		defer db.Close(ctx)
	}
	copied, err := db.CopyFrom(ctx, pgx.Identifier{"items"}, []string{"id", "name"}, pgx.CopyFromRows([][]any{{200, "confidential"}, {201, "confidential"}}))
	if err != nil {
		return err
	}
	fmt.Println("pgx copies", copied)

	size, err := strconv.Atoi(os.Args[1])
	if err != nil {
		return err
	}
	var echo string
	long := strings.Repeat("confidential", size/len("confidential"))
	if err := db.QueryRow(ctx, "select $1::text", long).Scan(&echo); err != nil {
		return err
	}
	fmt.Println("pgx gets a long value back:", echo == long)

	var batch pgx.Batch
	batch.Queue("update items set name = $1 where id = 200", "confidential too")
	batch.Queue("delete from items where id = $1", 201)
	if err := db.SendBatch(ctx, &batch).Close(); err != nil {
		return err
	}

	ended := make(chan error)
	go func() {
		_, err := db.Exec(ctx, "select pg_sleep(987654)")
		ended <- err
	}()
	for {
		select {
		case err := <-ended:
			if e, ok := errors.AsType[*pgconn.PgError](err); !ok || e.Code != "57014" {
				return fmt.Errorf("the statement was not cancelled: %w", err)
			}
			fmt.Println("pgx cancels")
			return nil
		case <-time.After(200 * time.Millisecond):
			if err := db.PgConn().CancelRequest(ctx); err != nil {
				return err
			}
		}
	}
}
