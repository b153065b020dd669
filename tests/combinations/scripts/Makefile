all: work-target tick-target

work-target:
	bash work statement

tick-target:
	@bash tick
