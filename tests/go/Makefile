.PHONY: all lint
all:
	$(MAKE) -C ../../examples go
	go build -o worker .

lint: all
	gofmt -d . | (! grep .) && go vet .
